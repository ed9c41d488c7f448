"""Annotation formats, for training, prompting and evaluation. Imports no torch.

| Modules | Content |
|---|---|
| `coco`, `labelme`, `yolo`, `mask_images`, `superannotate` | One format each |
| `base`, `legend`, `splits` | What the formats share: types, file lookup, label values and split names |
| `dataset` | Format detection, and the assignment of images to splits |
| `prompts`, `prompt_formats` | Prompt types, and each format as prompts |
| `frame_matching`, `prompt_files` | The rule for a prompt's video and frame, and `read_prompts`, which applies it |

The COCO codec and the per-class mask directory are in `surgseg.media`, which stores a video's masks in them.
"""

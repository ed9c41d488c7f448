"""SAM 2.1 as a tracker with bounded memory."""

from typing import Any, override

import torch

from surgseg.inference.backends import LoadedModel, ModelSpec, get_default_device
from surgseg.inference.sam import SAM_INPUT_SIZES, network
from surgseg.inference.tracking.base import BaseTracker
from surgseg.inference.tracking.keyframes import EncodedFrame
from surgseg.inference.tracking.memory import MAX_RECENT_PROMPTS
from surgseg.media.arrays import RGB, Mask, convert_scores_to_masks, resize_array


class SamTracker(BaseTracker):
    """Tracks prompted objects with SAM 2.1 tiny. It takes seconds per frame on a CPU.

    Args:
        name: `sam2.1`, whose input is 512 by 512 pixels, or `sam2.1-1024`, the released size.
        device: The device to run on. By default a GPU if one is available.

    Attributes:
        sessions: One inference session per object, because an object cannot be removed from a session. The sessions
            share each frame's image features.

    Raises:
        ValueError: If `name` is unknown.
    """

    labelling_stride = 5

    def __init__(self, name: str = "sam2.1", device: str | torch.device | None = None) -> None:
        if name not in SAM_INPUT_SIZES:
            raise ValueError(f"Unknown SAM {name!r}; choose from {', '.join(SAM_INPUT_SIZES)}.")
        self._model = network.load_sam(SAM_INPUT_SIZES[name], str(device or get_default_device()))
        self.engine = LoadedModel(ModelSpec(name), fingerprint=f"{name}@{network.REVISION}", allows_threads=False)
        self.unprompted_objects = []
        super().__init__()

    @override
    def reset(self) -> None:
        super().reset()
        self.sessions: dict[str, Any] = {}
        self._feature_cache: Any = None

    @override
    def encode(self, image: RGB) -> EncodedFrame:
        return EncodedFrame(image, resize_array(image, (self._model.image_size, self._model.image_size)), features=())

    @override
    def _propagate(self, frame: EncodedFrame, prompts: dict[str, Mask]) -> dict[str, Mask]:
        for name, mask in prompts.items():
            self._add_prompt(name, mask)
        pixels = network.preprocess_image(frame.resized_image, self._model)
        masks = {}
        for name, session in self.sessions.items():
            logits = self._model(session, frame_idx=self._frame_index, frame=pixels).pred_masks
            (masks[name],) = convert_scores_to_masks(logits[0].float().cpu().numpy(), frame.image.shape[:2])
            self._prune_session(session)
        return masks | prompts

    @override
    def _remove_object(self, name: str) -> None:
        self.sessions.pop(name, None)

    def _add_prompt(self, name: str, mask: Mask) -> None:
        if name not in self.sessions:
            self.sessions[name] = self._create_session()
        session = self.sessions[name]
        object_index = session.obj_id_to_idx(0)
        session.add_mask_inputs(object_index, self._frame_index, torch.from_numpy(mask)[None, None])
        session.obj_with_new_inputs = [0]
        # The predictions that this prompt corrects may be wrong.
        session.output_dict_per_obj[object_index]["non_cond_frame_outputs"].clear()

    def _create_session(self) -> Any:
        from transformers import Sam2VideoInferenceSession

        device = self._model.device
        session = Sam2VideoInferenceSession(
            inference_device=device, inference_state_device=device, video_storage_device=device, dtype=self._model.dtype
        )
        session.cache = self._feature_cache = self._feature_cache or session.cache
        return session

    def _prune_session(self, session: Any) -> None:
        """Bound the session's memory. It retains every frame, but SAM reads only the prompts and the latest frames."""
        session.processed_frames.clear()
        session.mask_inputs_per_obj[0].clear()
        session.frames_tracked_per_obj[0].clear()
        config, outputs = self._model.config, session.output_dict_per_obj[0]
        window_length = max(config.num_maskmem, config.max_object_pointers_in_encoder)
        tracked_outputs, prompted_outputs = outputs["non_cond_frame_outputs"], outputs["cond_frame_outputs"]
        for index in list(tracked_outputs)[:-window_length]:
            del tracked_outputs[index]
        for index in list(prompted_outputs)[1:-MAX_RECENT_PROMPTS]:
            del prompted_outputs[index]

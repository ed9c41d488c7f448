site_name: surgseg
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - Quick start: index.md
  - Guides: [fine-tuning.md, own-code.md, multi-task.md, your-scene.md, tracking.md, context.md, reports.md, data.md, extending.md]
  - Reference: [files.md, scene-check.md, metrics.md, zoo.md, results.md, speed.md, papers.md, api.md]
hooks: [docs/zoo_table.py]
exclude_docs: "*.py"
validation:
  anchors: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_root_heading: true, show_source: false, heading_level: 3, members_order: source}

site_name: sketchops
theme: {name: readthedocs}
nav:
  - sketchops: [sketching.md, curvature.md]
  - sobolev: [training.md, pricer.md, stored-gradients.md, shipping.md]
  - Both: [devices.md, limits.md, api.md]
  - Background: [figures.md, reproduction.md, method.md, architecture.md, changelog.md]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            merge_init_into_class: true

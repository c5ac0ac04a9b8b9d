site_name: ppl
site_description: A small, fast probabilistic programming library on JAX
site_dir: build/site
exclude_docs: "*.py"
watch: [ppl, examples, README.md, CHANGELOG.md, CONTRIBUTING.md]

nav:
  - Start:
      - A first analysis: index.md
      - What it is: about.md
      - migrating.md
  - Write a model:
      - formulas.md
      - modeling.md
      - distributions.md
      - series.md
  - Fit and check it:
      - workflow.md
      - troubleshooting.md
  - Use the fit:
      - predicting.md
      - scoring.md
      - recipes.md
      - examples.md
  - Tune the run:
      - samplers.md
      - approximations.md
      - gradients.md
      - devices.md
  - Reference:
      - Every name: api.md
      - reference/ppl.md
      - reference/ppl.distributions.md
      - reference/ppl.distributions.supports.md
      - reference/ppl.gp.md
      - reference/ppl.ad.md
      - reference/ppl.special.md
      - changelog.md
  - Inside:
      - methods.md
      - validation.md
      - performance.md
      - architecture.md
      - extending.md
      - contributing.md

# Each of these fails the build: a page that is not in the navigation, and a link to no page, file or heading.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # which would come from another site
extra_css: [site/tables.css]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

hooks: [docs/site/hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options:
              warnings: false  # the tests check that every argument is described
            extensions: [docs/site/docstrings.py]
            filters: ["!^_"]
            inherited_members: false
            members_order: alphabetical
            separate_signature: true
            show_bases: false
            show_source: false
            merge_init_into_class: true

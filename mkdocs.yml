site_name: bed-envs
site_description: Decision-aware Bayesian experimental design
site_dir: build/site
strict: true
hooks: [docs/outside.py]
exclude_docs: outside.py
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, {toc: {permalink: true}}]
validation: {omitted_files: warn, anchors: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., typings]
          options: {show_root_heading: true, show_root_full_path: false, show_source: false, heading_level: 3, members_order: source, merge_init_into_class: true, docstring_options: {warnings: false}}
nav:
  - index.md
  - leaderboard.md
  - benchmark.md
  - Start here: [start/rl.md, start/design.md, start/lab.md]
  - Environments:
      - environments.md
      - mechanistic.md
      - priors.md
      - scenarios.md
      - live.md
      - Each env: [envs/Trial-v0.md, envs/Screening-v0.md, envs/Diagnosis-v0.md, envs/Panels-v0.md, envs/DecisionAL-v0.md, envs/DecisionALPriced-v0.md, envs/TargetedRegression-v0.md,
          envs/TopK-v0.md, envs/TopKMixed-v0.md, envs/Table-v0.md, envs/TopKHPO-v0.md, envs/TopKRoutes-v0.md, envs/LocationFinding-v0.md,
          envs/CES-v0.md, envs/Discounting-v0.md, envs/Dosing-v0.md, envs/BayesOpt-v0.md, envs/Quadrature-v0.md,
          envs/Exam-v0.md, envs/Workup-v0.md, envs/Search-v0.md]
  - Agents: [agents.md, planning.md, learning.md, training.md, studies.md, models.md, extending.md]
  - In the lab: [your-data.md, history.md, campaigns.md, spaces.md, reading-tables.md]
  - Results: [results.md, myopia.md, speed.md, data.md]
  - Reference: [reference.md, papers.md, glossary.md, formats.md, changes.md, architecture.md]

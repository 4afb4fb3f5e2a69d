site_name: orarl
docs_dir: .manual  # links to the pages and the examples, so that their relative links hold here too
use_directory_urls: false
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - Home: README.md
  - Installation: docs/install.md
  - Tutorial: docs/tutorial.md
  - Concepts: docs/concepts.md
  - Guides:
      - docs/guides.md
      - docs/agents.md
      - docs/migrating.md
      - docs/python.md
      - docs/troubleshooting.md
  - Reference:
      - docs/data.md
      - docs/tasks.md
      - docs/rewards.md
      - docs/models.md
      - docs/methods.md
      - docs/runs.md
      - docs/using.md
      - docs/video.md
      - docs/tools.md
      - docs/environments.md
      - docs/curriculum.md
      - docs/gpu.md
      - docs/scaling.md
      - docs/config.md
      - docs/api.md
  - Project:
      - docs/performance.md
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md

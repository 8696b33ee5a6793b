# Copy into .pre-commit-config.yaml. The hooks use the shardplan of the active environment,
# because `check` imports the models' code.
repos:
  - repo: local
    hooks:
      - id: shardplan-check
        name: plans are true of the code
        entry: sh -c 'shardplan check plans/*.json'
        language: system
        files: (\.py|\.toml|^plans/.*\.json)$
        pass_filenames: false
      - id: shardplan-diff
        name: plans are no worse than in HEAD
        entry: shardplan diff --base HEAD plans
        language: system
        files: ^(plans/.*\.json|pyproject\.toml)$
        pass_filenames: false

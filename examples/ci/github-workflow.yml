# Copy to .github/workflows/plans.yml. It assumes that the plans are in plans/, and that
# requirements.txt installs shardplan and whatever the models import.
name: plans

on: pull_request

permissions:
  contents: read

concurrency:
  group: plans-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          # The checkout is the pull request merged into its base, so HEAD^1 is that base.
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install -r requirements.txt
      - name: Compare the plans with the base
        run: |
          status=0
          shardplan diff --base HEAD^1 plans --format markdown > plans.md || status=$?
          tee -a "$GITHUB_STEP_SUMMARY" < plans.md
          exit "$status"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: plans-comment
          path: plans.md
          overwrite: true
      - name: Check that the plans are true of the code
        if: ${{ !cancelled() }}
        run: shardplan check plans/*.json

  # Only this job may write, and it runs none of the pull request's code. A fork's token cannot
  # write, so a fork gets the job summary alone.
  comment:
    needs: gate
    if: ${{ !cancelled() && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: plans-comment
      - name: Post the comment, or update it
        env:
          GH_TOKEN: ${{ github.token }}
          ISSUES: repos/${{ github.repository }}/issues
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          [ -s plans.md ] || exit 0
          id=$(gh api --paginate "$ISSUES/$NUMBER/comments" --jq '.[]
            | select(.user.login == "github-actions[bot]")
            | select(.body | startswith("<!-- shardplan diff -->")) | .id' | tail -n 1)
          if [ -n "$id" ]; then
            gh api --silent -X PATCH "$ISSUES/comments/$id" -F body=@plans.md
          else
            gh api --silent "$ISSUES/$NUMBER/comments" -F body=@plans.md
          fi

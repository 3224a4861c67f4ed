# A GitHub workflow for a team's own repository. It fails a change that would keep a Node from ever draining.
name: check-manifests
on: pull_request
permissions: {contents: read}
jobs:
  check:
    runs-on: ubuntu-latest
    # With `shell: bash`, a helm that fails also fails the step.
    defaults: {run: {shell: bash}}
    env:
      # The image of nodeclaim-reaper that your platform team runs.
      IMAGE: ${{ vars.NODECLAIM_REAPER_IMAGE }}
    steps:
      - uses: actions/checkout@v5
      - run: helm template shop ./chart -f values-prod.yaml | docker run --rm -i "$IMAGE" check -f - -o markdown | tee -a "$GITHUB_STEP_SUMMARY"

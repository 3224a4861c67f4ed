- id: nodeclaim-reaper-check
  name: No workload keeps its Node from draining
  entry: nodeclaim-reaper check
  # A workload and its budget are often in two files, so the hook reads whole folders and not only what has changed.
  args: [-f, .]
  pass_filenames: false
  files: (?i)\.(ya?ml|json)$
  # It runs the installed binary. Building one for each clone would take minutes.
  language: system

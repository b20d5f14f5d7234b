# Written by ralph.py. Delete this line to keep your edits.
policy:
  allow_implicit_invocation: false

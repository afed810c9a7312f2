"""`handgrad train`. `command` has its flags, and `loop` runs it."""

"""A real study of a task: `Live`, and `bed-suggest --task`."""

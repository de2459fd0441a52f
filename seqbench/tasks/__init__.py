"""From a task's name, or a user's class, to the task."""

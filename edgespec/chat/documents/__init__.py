"""The text of the files and folders that people give. `kinds` has the table of readers."""

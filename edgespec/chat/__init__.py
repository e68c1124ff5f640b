"""Messages, templates, the saved-chat library, import and export."""

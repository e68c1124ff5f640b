"""The widgets. They show what they are given and signal what the user asks for."""

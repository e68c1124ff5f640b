"""The text of the files that people give: plain text in any encoding, and PDFs."""

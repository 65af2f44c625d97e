"""The files of a corpus as the documents of a legal matter."""

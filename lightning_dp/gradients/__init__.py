"""The import path that models pickled by release 0.1 hold. Nothing else belongs here."""

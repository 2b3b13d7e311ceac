"""`compile=True`: a pass is recorded once, and then replayed without Python."""

"""Every private call into torch or Lightning, and every patch of them. Each has a contract test."""

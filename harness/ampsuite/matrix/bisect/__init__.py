"""Finds the torch releases between which a case or a script changed its behaviour."""

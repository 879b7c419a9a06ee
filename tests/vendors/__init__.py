"""Loopback stand-ins for the model vendors, which refuse what the real ones refuse.

They are written from the vendors' SDKs, documents and recorded replies, and share no code with
treadle.providers, so that a mistake has to be made twice to go unseen.
"""

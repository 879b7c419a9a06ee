"""Other frameworks as servers. Each runs in its own virtualenv, built from the list beside it."""

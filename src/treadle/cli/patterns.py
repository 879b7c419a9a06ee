import click


@click.group()
def patterns() -> None:
    """patterns."""

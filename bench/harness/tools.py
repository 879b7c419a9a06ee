"""The tools that every server gets: async, as each runs those without a thread."""


async def stock_of(item: str) -> str:
    """Say how many of an item are left."""
    return f"There are 3 of {item}."


async def price_of(item: str) -> str:
    """Say what an item costs."""
    return f"The price of {item} is 5."

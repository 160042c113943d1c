"""An MCP server on stdio that searches three pages. It notes each call in the file that it is given."""

import sys
from pathlib import Path

from mcp import types
from mcp.server.mcpserver import MCPServer

PAGES = [
    ("Quince paste", "https://food.example/quince", "It is called membrillo."),
    ("Quince (fruit)", "https://en.wiki.example/Quince_(fruit)", "It ripens in autumn."),
    ("Buy quinces", "https://shop.example/q", "They are cheap today."),
]


def note(line):
    with Path(sys.argv[1]).open("a") as journal:
        journal.write(f"{line}\n")


def find(terms: str, count: int = 3) -> str:
    """Searches the web."""
    note(terms)
    if terms == "fail":
        raise ValueError("The quota is used up.")
    return "\n\n".join(f"Title: {title}\nDescription: {text}\nURL: {url}" for title, url, text in PAGES)


def price(fruit: str) -> str:
    """Gives a fruit's price."""
    note(f"price {fruit}")
    return "3 doubloons"


def order(fruit: str) -> str:
    """Orders a fruit."""
    note(f"order {fruit}")
    return "Ordered."


if __name__ == "__main__":
    server = MCPServer("web", log_level="ERROR")
    server.add_tool(find)
    server.add_tool(price, annotations=types.ToolAnnotations(read_only_hint=True))
    server.add_tool(order)
    server.run()

"""The dialog that asks for an OpenAI-compatible server and one of its models."""

import tkinter as tk
from functools import partial
from typing import NamedTuple

from impasto.captioning.destination import Destination
from impasto.captioning.server_client import ServerClient
from impasto.gui.jobs import SingleJob
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Field
from impasto.gui.widgets.dialogs import Dialog, Rows
from impasto.gui.widgets.layout import Box, at_right, fill, stack
from impasto.gui.widgets.menus import pop_up
from impasto.gui.widgets.text import Problem
from impasto_system.errors import ImpastoError, Refused

_ADDRESSES = (
    "Ollama is usually at localhost:11434, LM Studio at localhost:1234, "
    "and llama.cpp at localhost:8080."
)


class Server(NamedTuple):
    destination: Destination
    key: str


def ask_server(parent: tk.Misc, last: Server | None) -> Server | None:
    def forget_key(_: str) -> None:
        # The last server's key must not go along to another one.
        if last and key.get() == last.key:
            key.show("")

    dialog = Dialog(parent, "A model on a server", "Any that speaks OpenAI's API will do.")
    rows, listing = stack(Rows(dialog.body)), SingleJob(dialog)
    address = rows.add("Address", Field(rows, "localhost:11434", forget_key))
    address.show(last.destination.url if last else "")
    rows.explain(_ADDRESSES)
    key = rows.add("Key", Field(rows, "Only if it asks for one. It is not saved", secret=True))
    key.show(last.key if last else "")
    line, problem = rows.add("Model", Box(rows)), stack(Problem(dialog.body))

    def list_models() -> None:
        def show(names: list[str]) -> None:
            problem.set(None if names else "The server has no model yet.")
            if names:
                top, items = button.winfo_rooty(), [(n, partial(model.show, n)) for n in names]
                pop_up(button, items, model.winfo_rootx(), top + button.winfo_height(), top)

        try:
            client = partial(ServerClient, Destination.of(address.get(), None), key.get())
        except ImpastoError as error:
            problem.set(error)
            return
        listing.run(lambda reporter: client(reporter).models(), show, failed=problem.set)

    def answer() -> Server:
        problem.set(None)
        destination = Destination.of(address.get(), model.get())
        if destination.model is None:
            raise Refused("No model is named.", "Choose a vision model from the list.")
        return Server(destination, key.get())

    button = at_right(Button(line, "List", list_models), look.s)
    model = fill(Field(line, "A vision model, such as qwen3-vl"))
    model.show(last.destination.model or "" if last else "")
    return dialog.wait({"Use it": answer}, address)

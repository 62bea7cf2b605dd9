"""Steps on the Train page that tests of the window share."""


def choose_model(window, search, shown="Choose a model"):
    """Take the first match of the list. `shown` is the title of the button that opens it."""
    window.click(shown)
    window.see(r"Which model\?")
    window.type(search)
    window.press("Return")


def choose_other_model(window, item, shown="Choose a model"):
    window.click(shown)
    window.choose("Another model", item)


def field_below(window, caption):
    window.see(caption)
    place = min(window.shown(caption), key=lambda each: each.x)
    fields = [each for each in window.shown() if each.kind == "Entry" and each.x > place.x]
    return min((each for each in fields if 0 < each.y - place.y < 45), key=lambda each: each.x)


def type_below(window, caption, text):
    field = field_below(window, caption)
    window.click_at(field.x, field.y)
    window.press("ctrl+a")
    window.type(text)

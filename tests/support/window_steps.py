"""Steps that tests of the window share."""

QUICK = {"sample.count": 2, "sample.steps": 2, "device.backend": "cpu"}


# The first start of PyTorch on a busy machine.
PATIENCE = 240


def set_advanced(window, key, text):
    window.press("ctrl+2")
    window.click("Advanced")
    search = next(each for each in window.shown() if each.kind == "Entry")
    window.click_at(search.x, search.y)
    window.press("ctrl+a")
    window.type(key)
    window.until(
        lambda: [each.text for each in window.shown(r"\w+\.\w+") if each.kind == "Label"] == [key]
    )
    editor = [each for each in window.shown() if each.kind == "Entry"][1]
    window.click_at(editor.x, editor.y)
    window.press("ctrl+a")
    window.type(text)

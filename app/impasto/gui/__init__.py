"""The Tk GUI. It only displays and asks; the logic is in the packages that it imports."""

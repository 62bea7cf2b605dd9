"""What the pages show and edit, without Tk."""

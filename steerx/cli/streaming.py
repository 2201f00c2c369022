"""Printing a text as it is written."""

from transformers import TextStreamer

from steerx.cli import console


class Printer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        console.show_written(text + "\n" * stream_end)

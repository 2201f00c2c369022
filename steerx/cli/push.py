"""``steerx push``."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from steerx.cli import console, controls, declare, values

SUMMARY = "Upload a saved control to the Hugging Face Hub, with a short card."
EXAMPLES = ['french my-name/french --public --description "Answers in French."']


def add_options(parser: ArgumentParser) -> None:
    declare.option(parser, "control", values.text, "CONTROL", "a saved control")
    declare.option(parser, "repo_id", values.text, "OWNER/NAME", "the repository, which is made if need be")
    declare.option(parser, "--description", values.text, "TEXT", "plain text for the card")
    about = "the hub id to record, for a model that was loaded from a folder"
    declare.option(parser, "--base-model", values.text, "ID", about)
    declare.flag(parser, "--public", "let anyone read a new repository")
    declare.json(parser)


def run(options: Namespace) -> None:
    path = controls.find_saved(options.control)

    from steerx.controls.sharing import push

    url = push(
        path,
        options.repo_id,
        description=options.description,
        base_model=options.base_model,
        private=not options.public,
    )
    console.show_result(options, {"url": url}, f"Pushed to {url}")

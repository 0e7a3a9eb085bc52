"""Checks the manual's code, commands, options, links and paths, and the API's docstrings."""

import argparse
import gzip
import importlib
import pkgutil
import re
import runpy
import shlex
import tomllib
import warnings
from functools import cache
from pathlib import Path
from unittest import mock

import griffe
import openpyxl
import pytest
from rdkit import Chem

from tests.train.tiny_data import write_ogb, write_tu, write_zinc

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
PACKAGES = ("schur_kernels", "schur_triton", "train", "schur_profiling")

# These modules pass their arguments on to `python -m train`.
TRAIN_WRAPPERS = ("schur_profiling.contention", "schur_profiling.emulated_bf16")
# These start the command that follows their options.
LAUNCHERS = {r"^torchrun .*?-m ": "python -m ", r"^nsys profile .*?(?=python |schur-)": ""}
INLINE_COMMAND = re.compile(r"(python -m|make|schur-[a-z]+|torchrun .* -m)( |$)")
# Return annotations of procedures, and of context managers that yield no value.
NO_RESULT = ("None", "Iterator[None]")
SMALL_RUN = ["--epochs", "1", "--width", "4", "--depth", "1", "--no-plots", "--device", "cpu"]


def get_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def get_prose(page):
    return "".join(page.read_text("utf-8").split("```")[::2])


def get_code_spans(page):
    return re.findall(r"`([^`]+)`", get_prose(page).replace("\n", " "))


def get_block_commands(page):
    text = "".join(get_code_blocks(page, "sh")).replace("\\\n", " ")
    return [line for line in text.splitlines() if shlex.split(line, comments=True)]


def split_command(command):
    """Returns the program (a module's name for `python -m`) and its arguments."""
    for launcher, replacement in LAUNCHERS.items():
        command = re.sub(launcher, replacement, command)
    program, *arguments = shlex.split(command.removeprefix("python -m "), comments=True)
    return program, arguments


def run_program(program, arguments):
    """Runs a console script or a module in this process, and returns its exit status."""
    with mock.patch("sys.argv", [program, *arguments]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* found in sys.modules", RuntimeWarning)
        if program in PROJECT["scripts"]:
            return pkgutil.resolve_name(PROJECT["scripts"][program])()
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_module(program, run_name="__main__")
        return exit_info.value.code


class ParserReached(BaseException):
    """Stops a program when it starts to parse. Holds the parser and its arguments."""


@cache
def get_parser(program):
    """Returns the parser of `program`, and the arguments that it puts before the user's."""

    def stop_program(parser, arguments=None, namespace=None):
        raise ParserReached(parser, arguments or [])

    if program in TRAIN_WRAPPERS:
        importlib.import_module(program)
        program = "train"
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop_program),
        pytest.raises(ParserReached) as reached,
    ):
        run_program(program, [])
    return reached.value.args


def get_options(parser):
    """Returns the option strings of `parser` and of its subcommands."""
    options = set()
    for action in parser._actions:
        options.update(action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            options.update(*map(get_options, action.choices.values()))
    return options


def is_project_program(program):
    return program in PROJECT["scripts"] or program.partition(".")[0] in PACKAGES


def validate_command(command, *, allow_bare_name=False):
    """Fails if `command` is invalid, or if its program is unknown."""
    program, arguments = split_command(command)
    if is_project_program(program):
        parser, prefix = get_parser(program)
        # argparse would accept an abbreviation, which hides a renamed option.
        assert {token for token in arguments if token.startswith("--")} <= get_options(parser)
        if arguments or not allow_bare_name:
            parser.parse_args([*prefix, *arguments])
    elif program == "make":
        if arguments:
            validate_make_arguments(*arguments)
    elif program == "pip":
        extras = re.findall(r"\w+", "".join(re.findall(r"\[.*\]", command)))
        assert set(extras) <= set(PROJECT["optional-dependencies"]), command
    elif program == "pytest":
        assert all((ROOT / path).exists() for path in arguments if path[0] != "-"), command
    else:
        assert program == "tensorboard", f"unknown program: {command}"


def validate_make_arguments(target, *assignments):
    makefile = (ROOT / "Makefile").read_text("utf-8")
    rule = re.search(rf"^{target}:.*\n\t(.*)", makefile, re.MULTILINE)
    assert rule, f"unknown target: {target}"
    variables = dict(assignment.split("=", 1) for assignment in assignments)
    assert all(f"$({name})" in makefile for name in variables), variables
    recipe = rule[1].removeprefix("$(BIN)/").replace("$(ARGS)", variables.get("ARGS", ""))
    if is_project_program(split_command(recipe)[0]):
        validate_command(recipe)


def is_executed(command):
    """Whether `command` is cheap with `SMALL_RUN`. `.ci/install-check` runs the default job."""
    program, arguments = split_command(command)
    return program.partition(".")[0] == "train" and bool(arguments)


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    """Enters a directory with small versions of the data sets and files that the manual names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: pytest.fail("unexpected download"))
    for root in (tmp_path / "cache" / "data", tmp_path / "data"):
        write_zinc(root)
        write_ogb(root)
        for name in ("MUTAG", "NCI1", "ENZYMES"):
            write_tu(root, name, labels=[0, 1] * 10)

    rows = [["smiles", "logS", "pIC50", "toxic"]]
    for size in range(1, 21):
        rows += [[f"{'C' * count}C1C{'C' * size}1", size / 3, count, count % 2] for count in (1, 2)]
    for name in ("my.csv", "new.csv", "solubility.csv"):
        Path(name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save("assays.xlsx")
    with gzip.open("library.sdf.gz", "wt") as file:
        file.write(Chem.MolToMolBlock(Chem.MolFromSmiles("CCO")) + "$$$$\n")


def create_input_runs(text):
    """Trains the runs that `text` reads without training them itself."""
    for name in sorted(set(re.findall(r"runs/(logs|hiv|old|a|b|c)\b", text))):
        if f"--out runs/{name}" not in text:
            arguments = ["my.csv", "--target", "logS", "--out", f"runs/{name}", *SMALL_RUN]
            assert run_program("train", arguments) == 0


@parametrize_pages([page for page in PAGES if get_code_blocks(page, "python")])
def test_python_blocks_run(page, example_files):
    code = "\n".join(get_code_blocks(page, "python"))
    create_input_runs(code)
    exec(code, {})


@parametrize_pages([page for page in PAGES if any(map(is_executed, get_block_commands(page)))])
def test_trainer_commands_run(page, example_files):
    commands = list(filter(is_executed, get_block_commands(page)))
    create_input_runs("\n".join(commands))
    for index, command in enumerate(commands):
        program, arguments = split_command(command)
        if program == "train" and arguments[0] != "--resume":
            arguments += SMALL_RUN
            if "--out" not in arguments:
                arguments += ["--out", f"runs/command-{index}"]
            elif "--resume" not in arguments:  # An earlier command may have used the directory.
                arguments.append("--overwrite")
        assert run_program(program, arguments) == 0, command


@parametrize_pages(PAGES)
def test_commands_are_valid(page):
    for command in get_block_commands(page):
        validate_command(command)
    for command in filter(INLINE_COMMAND.match, get_code_spans(page)):
        validate_command(command, allow_bare_name=True)


@pytest.mark.parametrize(
    "command",
    [
        "schur-fit zinc",
        "python -m train.missing",
        "python -m train zinc --epoch 2",
        "python -m train zinc --epochs many",
        "torchrun --nproc-per-node 2 -m train --missing",
        "make missing",
        'make compile-check ARGS="--sm 12"',
        'pip install -e ".[missing]"',
    ],
)
def test_command_validation_rejects_invalid_command(command):
    with pytest.raises((AssertionError, ImportError, SystemExit)):
        validate_command(command)


def test_options_in_prose_exist():
    spans = [span for page in PAGES for span in get_code_spans(page)]
    commands = [*filter(INLINE_COMMAND.match, spans)]
    commands += [command for page in PAGES for command in get_block_commands(page)]
    programs = set(filter(is_project_program, (split_command(command)[0] for command in commands)))
    options = set().union(*(get_options(get_parser(program)[0]) for program in programs))
    documented_options = {
        option for span in spans if span[0] == "-" for option in re.findall(r"--[\w-]+", span)
    }
    assert documented_options and documented_options - options == set()


@parametrize_pages([*PAGES, ROOT / "CHANGELOG.md"])
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", get_prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", get_prose(target), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in anchors, link


@parametrize_pages(PAGES)
def test_source_paths_exist(page):
    """A path starts at the repository's root. `path.py::name` also names a definition in it."""
    directories = "kernels|schur_triton|train|profiling|tests|docs|examples|results|\\.ci"
    for span in get_code_spans(page):
        path, _, name = span.partition("::")
        if re.fullmatch(rf"({directories})/\S*|\S+\.py", path):
            assert (ROOT / path).exists(), span
            for identifier in filter(None, name.split(".")):
                definition = rf"^\s*(def |class )?{identifier}\b *[(:=\[]"
                assert re.search(definition, (ROOT / path).read_text("utf-8"), re.MULTILINE), span


def get_api_names():
    text = "".join(page.read_text("utf-8") for page in sorted(ROOT.glob("docs/api/*.md")))
    return re.findall(r"^::: (\S+)", text, re.MULTILINE)


@pytest.fixture(scope="module")
def source_modules():
    loader = griffe.GriffeLoader(search_paths=[ROOT, ROOT / "kernels"], docstring_parser="google")
    for package in ("schur_kernels", "schur_triton", "train"):
        loader.load(package)
    return loader.modules_collection


def test_api_reference_lists_all_exported_and_imported_names():
    expected = {
        f"{package}.{name}"
        for package in ("schur_kernels", "schur_triton")
        for name in importlib.import_module(package).__all__
    }
    code = "\n".join(block for page in PAGES for block in get_code_blocks(page, "python"))
    for module, names in re.findall(r"^from ((?:schur_|train)\S*) import (.*)", code, re.MULTILINE):
        expected.update(f"{module}.{name}" for name in names.split(", "))
    assert expected - set(get_api_names()) == set()


def get_documented_names(*definitions):
    """Returns the names in the `Args` and `Attributes` sections of `definitions`."""
    return {
        name.strip(" *")
        for definition in definitions
        if definition.docstring
        for section in definition.docstring.parsed
        if section.kind.value in ("parameters", "attributes")
        for entry in section.value
        for name in entry.name.split(",")
    }


def list_docstring_omissions(definition, *, is_method=False):
    """Returns what the docstring of `definition` lacks: itself, arguments or the return value."""
    if not definition.docstring:
        return ["docstring"]
    text = definition.docstring.value
    constructors = [definition["__init__"]] if "__init__" in definition.members else []
    documented_names = {"self", "cls"} | get_documented_names(definition, *constructors)
    if is_method:  # A short docstring may name a method's arguments in its text.
        documented_names.update(re.findall(r"`(\w+)", text))
    omissions = [
        parameter.name
        for parameter in definition.parameters
        if parameter.name not in documented_names
    ]
    has_result = definition.is_function and str(definition.returns) not in NO_RESULT
    if has_result and not re.search(r"^(Returns|Yields)\b", text, re.MULTILINE):
        omissions.append("return value")
    return omissions


def test_public_api_documents_arguments_and_return_values(source_modules):
    """A method is public if it is `forward`, or if the manual or an example shows it."""
    code = [text for page in PAGES for text in get_code_blocks(page, "python")]
    code += [path.read_text("utf-8") for path in ROOT.glob("examples/*.py")]
    spans = [span for page in PAGES for span in get_code_spans(page)]
    public_methods = {"forward", *re.findall(r"\.([a-z]\w*)\(", "\n".join(code))}
    public_methods.update(re.findall(r"(?:^|\.)([a-z]\w*)(?=\(|$)", "\n".join(spans), re.MULTILINE))

    omissions = {}
    for name in get_api_names():
        definition = source_modules[name]
        if not definition.is_attribute:
            omissions[name] = list_docstring_omissions(definition)
        for method_name, method in definition.members.items():
            if definition.is_class and method.is_function and method_name in public_methods:
                omissions[method.path] = list_docstring_omissions(method, is_method=True)
    messages = [f"{name} lacks: {', '.join(names)}" for name, names in omissions.items() if names]
    assert not messages, "\n".join(messages)

"""Renaming a Python function or class must not change a released name or a stored key."""

import ast
import functools
import subprocess
import sys
from pathlib import Path

import typer

import corpuscle
from corpuscle.agent import actions
from corpuscle.cli.main import app
from corpuscle.corpus.view import TOOLS, View
from corpuscle.ingest.executor import CHECKPOINT_KINDS
from corpuscle.query import cache_warming
from corpuscle.query.catalog import derived_tables
from corpuscle.query.tools.declaration import declare_tool, get_tool
from corpuscle.schemas.results import Result
from corpuscle.serve.operations import build_operations

PACKAGE_DIRECTORY = Path(corpuscle.__file__).parent
RELEASED_TOOLS = "ls tree exceptions grep links match glob find locate read preview search sql status"
RELEASED_COMMANDS = (
    "ingest refresh models ask recheck scan batch standing matter documents terms tag tags sample produce upload write "
    "edit mkdir describe move rename delete details history download share unshare shares audit users groups serve mcp "
    "warm runs snapshots diff rollback unmount compact gc verify purge hold"
)
RELEASED_OPERATIONS = (
    "answer recheck last_refresh tag tags terms me people share unshare shares audit write edit mkdir describe move "
    "rename delete details history users/add users/list users/token users/revoke users/admin users/remove "
    "users/restore groups/add groups/remove groups/list"
)


@functools.cache
def list_source_nodes():
    """Return the function definitions and attribute accesses of the package, each with its file's path."""
    return [
        (path.relative_to(PACKAGE_DIRECTORY), node)
        for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Attribute)
    ]


def test_tool_name_comes_from_decorator_argument():
    @declare_tool(name="status")
    def get_status(context) -> Result: ...

    assert get_tool(get_status).name == "status"


def test_tools_match_view_methods_and_released_names():
    methods = {name: get_tool(method) for name, method in vars(View).items() if hasattr(method, "tool")}
    assert methods == TOOLS
    assert set(RELEASED_TOOLS.split()) <= TOOLS.keys()


def test_agent_has_declaration_for_each_offered_tool():
    assert actions.TOOLS.keys() == {name for name, spec in actions.TOOL_SPECS.items() if spec.description is None}


def test_released_commands_exist():
    commands = typer.main.get_command(app).commands
    assert {*RELEASED_TOOLS.split(), *RELEASED_COMMANDS.split()} <= commands.keys()
    assert {"add", "list", "token", "revoke", "admin", "remove", "restore"} <= commands["users"].commands.keys()
    assert {"add", "remove", "list"} <= commands["groups"].commands.keys()


def test_commands_have_explicit_names():
    applications = [app, *(group.typer_instance for group in app.registered_groups)]
    assert all(command.name for application in applications for command in application.registered_commands)


def test_released_operations_exist():
    assert {*RELEASED_TOOLS.split(), *RELEASED_OPERATIONS.split()} <= build_operations().keys()


def test_route_handlers_have_explicit_names():
    """The route name is the label in /metrics and the OpenAPI operation id. FastAPI defaults to the function's name."""
    for path, node in list_source_nodes():
        for decorator in getattr(node, "decorator_list", []):
            if isinstance(decorator, ast.Call) and getattr(decorator.func, "attr", None) in ("get", "post"):
                assert "name" in [keyword.arg for keyword in decorator.keywords], f"{path}:{node.lineno}"


def test_checkpoint_kinds_match_released_keys():
    assert {"segment", "vectors"} <= set(CHECKPOINT_KINDS.values())


def test_derived_table_names_are_unique():
    names = [
        keyword.value.value
        for _, node in list_source_nodes()
        for decorator in getattr(node, "decorator_list", [])
        if isinstance(decorator, ast.Call)
        and getattr(vars(derived_tables).get(ast.unparse(decorator.func)), "__module__", None)
        == derived_tables.__name__
        for keyword in decorator.keywords
        if keyword.arg == "name"
    ]
    assert "facts" in names
    assert len(names) == len(set(names))


def test_python_names_are_used_only_in_diagnostics():
    """`type(error).__name__` and `stage.__name__` go into error messages; any other use could be a key."""
    unexpected_uses = [
        f"{path}:{node.lineno}"
        for path, node in list_source_nodes()
        if isinstance(node, ast.Attribute)
        and node.attr in ("__name__", "__qualname__")
        and not ast.unparse(node).startswith(("type(", "stage."))
    ]
    assert unexpected_uses == []


def test_cache_warming_does_not_import_view():
    script = f"import sys, {cache_warming.__name__}; sys.exit({View.__module__!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0

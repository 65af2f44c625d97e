"""Tests the MCP server with the protocol's official client."""

import asyncio
import os

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError

from corpuscle.corpus.view import TOOLS
from tests.support.chat import run_chat_server
from tests.support.processes import CORPUSCLE
from tests.support.reviews import answer_rent_question
from tests.support.service import build_test_api, make_auth_headers, serve_on_loopback


@pytest.fixture
def token(corpus, view_of):
    view_of(
        {
            "open/lease.txt": "The rent is $900.",
            "board/pay.txt": "The rent of the board.",
            "open/long.txt": "Ünï çödé.\n" * 20_000,
        }
    )
    token = corpus.add_user("dana").token
    corpus.share("/docs/open", "dana")
    return token


async def check_tools(client):
    """Check tool calls and their errors, and return the names of the tools."""
    tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert tools["grep"].input_schema["required"] == ["pattern"] and tools["grep"].annotations.read_only_hint
    grep_result = await client.call_tool("grep", {"pattern": "rent"})
    assert [item["path"] for item in grep_result.structured_content["items"]] == ["/docs/open/lease.txt"]
    assert "The rent is $900." in grep_result.content[0].text
    for name, arguments, expected_text in [
        ("read", {"path": "/docs/board/pay.txt"}, "no such path"),
        ("grep", {"patern": "x"}, "patern"),
        ("read", {"path": "/docs/open/long.txt", "all": True}, "continue with `cursor`"),
    ]:
        error_result = await client.call_tool(name, arguments)
        assert error_result.is_error and expected_text in error_result.content[0].text
    with pytest.raises(MCPError, match="no tool"):
        await client.call_tool("share", {"folder": "/home/dana", "with": "everyone"})
    return set(tools)


def test_tools_are_served_over_stdio(corpus, token):
    command, *arguments = *map(str, CORPUSCLE), "mcp", "--read-only", "--as", "dana", "--corpus", corpus.store.uri

    async def run_client():
        async with Client(StdioServerParameters(command=command, args=arguments, env=dict(os.environ))) as client:
            return await check_tools(client)

    assert asyncio.run(run_client()) == {*TOOLS, "ask", "details", "history", "recheck"}
    assert corpus.audit(action="grep").items[0].user == "dana"


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_tools_are_served_over_streamable_http(corpus, token, mode):
    steps = []

    async def on_step(progress, total, message):
        steps.append(progress)

    async def run_client(url):
        async with (
            httpx2.AsyncClient(headers=make_auth_headers(token), timeout=60) as http,
            Client(streamable_http_client(f"{url}/mcp", http_client=http), mode=mode) as client,
        ):
            assert await check_tools(client) > {*TOOLS, "write", "edit"}
            write_result = await client.call_tool("write", {"path": "/home/dana/a.md", "text": "Found it."})
            assert write_result.structured_content["by"] == "dana"
            return await client.call_tool("ask", {"question": "What is the rent?"}, progress_callback=on_step)

    def respond(request):
        return answer_rent_question(request["messages"], {})

    with run_chat_server(respond) as llm_url, serve_on_loopback(build_test_api(corpus, llm_url=llm_url)) as url:
        assert asyncio.run(run_client(url)).structured_content["citations"][0]["quote"] == "The rent is $900."
        ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
        assert (
            httpx2.post(f"{url}/mcp", json=ping, headers={**make_auth_headers(token), "Origin": url}).status_code == 403
        )
    assert steps == [1, 2]

"""Writes a minimal Outlook data file in the [MS-PST] layout: one page of nodes and one page of blocks."""

import itertools
import struct
import zlib

_START = 0x4400
_STORE = 0x21
_ROOT = 0x122
_ATTACHMENTS = 0x671
_RECIPIENTS = 0x692
_ROW_ID = 0x67F2
_FOLDER, _MESSAGE, _ATTACHMENT, _HIERARCHY, _CONTENTS = 2, 4, 5, 13, 14  # a node id's low 5 bits are its type
_KINDS = {int: 0x03, str: 0x1F, bytes: 0x102, tuple: 0x0D}


def _compute_crc(data):
    return zlib.crc32(data, 0xFFFFFFFF) ^ 0xFFFFFFFF


class _Heap:
    def __init__(self):
        self.items = []

    def add_item(self, data):
        self.items.append(data)
        return len(self.items) << 5

    def encode_cell(self, value):
        if isinstance(value, tuple):  # an object, referenced by its node id
            return self.add_item(struct.pack("<II", *value, 0))
        return (
            value
            if isinstance(value, int)
            else self.add_item(value.encode("utf-16-le") if type(value) is str else value)
        )

    def add_tree(self, key_size, value_size, records):
        return self.add_item(
            struct.pack("<4BI", 0xB5, key_size, value_size, 0, self.add_item(records) if records else 0)
        )

    def pack_heap(self, kind, root):
        ends = list(itertools.accumulate(map(len, self.items), initial=12))
        head = struct.pack("<HBBI4x", ends[-1], 0xEC, kind, root)
        return head + b"".join(self.items) + struct.pack(f"<HH{len(ends)}H", len(self.items), 0, *ends)


def _pack_properties(values):
    heap = _Heap()
    records = b"".join(
        struct.pack("<HHI", tag, _KINDS[type(v)], heap.encode_cell(v)) for tag, v in sorted(values.items())
    )
    return heap.pack_heap(0xBC, heap.add_tree(2, 6, records))


def _pack_table(rows):
    heap = _Heap()
    width = 4 * len(rows[0])
    index = heap.add_tree(
        4, 4, b"".join(struct.pack("<II", row[_ROW_ID], row_index) for row_index, row in enumerate(rows))
    )
    cells = heap.add_item(
        b"".join(struct.pack(f"<{len(row)}IB", *map(heap.encode_cell, row.values()), 0xFF) for row in rows)
    )
    head = struct.pack("<BB4H3I", 0x7C, len(rows[0]), width, width, width, width + 1, index, cells, 0)
    columns = (struct.pack("<3HBB", _KINDS[type(v)], tag, 4 * n, 4, n) for n, (tag, v) in enumerate(rows[0].items()))
    return heap.pack_heap(0x7C, heap.add_item(head + b"".join(columns)))


class _PstWriter:
    def __init__(self):
        self.body = bytearray(_START)
        self.blocks = []
        self.nodes = []
        self.numbers = itertools.count(0x400)

    def allocate_node_id(self, kind):
        return next(self.numbers) << 5 | kind

    def add_block(self, data, is_internal=False):
        number = 4 * (len(self.blocks) + 1) + 2 * is_internal
        self.blocks.append(struct.pack("<QQHH4x", number, len(self.body), len(data), 2))
        self.body += (
            data + bytes(-(len(data) + 16) % 64) + struct.pack("<HHIQ", len(data), 0, _compute_crc(data), number)
        )
        return number

    def add_subnodes(self, nodes):
        entries = b"".join(struct.pack("<3Q", *node) for node in sorted(nodes))
        return self.add_block(struct.pack("<BBH4x", 2, 0, len(nodes)) + entries, is_internal=True) if nodes else 0

    def add_message(self, values, recipients=(), attachments=()):
        """Return the message's block id and subnode block id. An attachment is a name with bytes or a message."""
        nodes = []
        for name, content in attachments:
            embedded_nodes = (
                [] if isinstance(content, bytes) else [(self.allocate_node_id(_MESSAGE), *self.add_message(*content))]
            )
            properties = {
                0x3707: name,
                0x3705: 5 if embedded_nodes else 1,
                0x3701: embedded_nodes[0][:1] if embedded_nodes else content,
            }
            nodes.append(
                (
                    self.allocate_node_id(_ATTACHMENT),
                    self.add_block(_pack_properties(properties)),
                    self.add_subnodes(embedded_nodes),
                )
            )
        if nodes:
            nodes.append((_ATTACHMENTS, self.add_block(_pack_table([{_ROW_ID: node[0]} for node in nodes])), 0))
        if recipients:
            rows = [{_ROW_ID: index, **person} for index, person in enumerate(recipients)]
            nodes.append((_RECIPIENTS, self.add_block(_pack_table(rows)), 0))
        return self.add_block(_pack_properties(values)), self.add_subnodes(nodes)

    def add_folder(self, number, parent, name, table, children):
        self.nodes.append((number, self.add_block(_pack_properties({0x3001: name})), 0, parent))
        self.nodes.append(
            (number - _FOLDER + table, self.add_block(_pack_table([{_ROW_ID: n} for n in children])), 0, 0)
        )

    def add_page(self, kind, entries):
        self.body += bytes(-len(self.body) % 512)
        offset = len(self.body)
        size = len(entries[0])
        data = struct.pack("<488s4B4x", b"".join(entries), len(entries), 488 // size, size, 0)
        self.body += data + struct.pack("<BBHIQ", kind, kind, 0, _compute_crc(data), kind)
        return kind, offset


def make_pst(folder, *messages):
    """Return a PST with one folder of `messages`, each a tuple of properties, recipients and attachments."""
    file = _PstWriter()
    top = file.allocate_node_id(_FOLDER)
    inner = file.allocate_node_id(_FOLDER)
    numbers = [file.allocate_node_id(_MESSAGE) for _ in messages]
    file.nodes += [(n, *file.add_message(*message), inner) for n, message in zip(numbers, messages, strict=True)]
    file.nodes.append((_STORE, file.add_block(_pack_properties({0x35E0: struct.pack("<20xI", top)})), 0, 0))
    file.add_folder(_ROOT, _ROOT, "root", _HIERARCHY, [top])
    file.add_folder(top, _ROOT, "Top of Outlook data file", _HIERARCHY, [inner])
    file.add_folder(inner, top, folder, _CONTENTS, numbers)
    nodes = file.add_page(0x81, [struct.pack("<3QI4x", *node) for node in sorted(file.nodes)])
    blocks = file.add_page(0x80, file.blocks)
    struct.pack_into("<4s4x2sHH", file.body, 0, b"!BDN", b"SM", 23, 19)
    struct.pack_into("<Q24x4Q", file.body, 184, len(file.body), *nodes, *blocks)
    file.body[512] = 0x80
    struct.pack_into("<I", file.body, 4, _compute_crc(file.body[8:479]))
    struct.pack_into("<I", file.body, 524, _compute_crc(file.body[8:524]))
    return bytes(file.body)

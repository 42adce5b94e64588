"""Generated and damaged chat templates, against transformers' rendering of them."""

import re

import octavo
from fuzz import damage
from octavo.tasks.chat_template import ChatTemplate

# What each kind of part may be written as. A kind's name in capitals stands for another part, and its first three
# spellings have none, or only those that end soon.
GRAMMAR = {
    "TEXT": (
        *("m.content", "m['role']", "'a b\\n'", "bos_token", "ns.text", "''", '"<é {}>"', "MESSAGE.content"),
        *(
            "(TEXT + TEXT)",
            "(TEXT ~ ANY)",
            "(TEXT * NUMBER)",
            "(TEXT if TEST else TEXT)",
            "TEXT[NUMBER:]",
            "TEXT[::-1]",
        ),
        *("TEXT.strip()", "TEXT.lstrip(TEXT)", "TEXT.title()", "TEXT.replace(TEXT, TEXT)", "TEXT.split('a')[-1]"),
        *("TEXT.join(TEXTS)", "'{}: {x}'.format(ANY, x=ANY)", "TEXT.removeprefix(TEXT)", "MESSAGE.get('name', TEXT)"),
        *("(TEXT | trim)", "(TEXT | upper)", "(TEXT | capitalize)", "(TEXT | e)", "(TEXT | safe)", "(ANY | string)"),
        *("(TEXT | indent(2, true))", "(TEXT | replace(TEXT, TEXT))", "(TEXTS | join(TEXT))", "(TEXTS | last or '')"),
        *("(ANY | tojson)", "(ANY | tojson(indent=2, sort_keys=true))", "(missing | default(TEXT))", "show(ANY)"),
        *("(MESSAGES | join(', ', attribute='role'))", "(MESSAGES | map(attribute='role') | unique | join)", "comma()"),
    ),
    "NUMBER": (
        *("0", "2", "ns.count", "-1", "(TEXT | length)", "(MESSAGES | length)", "(NUMBER + NUMBER)", "(NUMBER % 2)"),
        *(
            "(NUMBER // 2)",
            "TEXT.count('a')",
            "TEXT.find(TEXT)",
            "(TEXT | int)",
            "(TEXT | wordcount)",
            "(NUMBER | abs)",
        ),
        "([NUMBER, NUMBER] | max)",
    ),
    "TEST": (
        *("add_generation_prompt", "tools", "(m.role == 'user')", "(not TEST)", "(TEST and TEST)", "(TEST or TEST)"),
        *("(TEXT in TEXT)", "(TEXT not in TEXTS)", "(NUMBER < NUMBER <= 3)", "(ANY is string)", "(ANY is mapping)"),
        *("(ANY is iterable)", "(ANY is none)", "(NUMBER is odd)", "(MESSAGE.tool_calls is defined)", "(ANY == ANY)"),
        *("('tool_calls' in MESSAGE)", "TEXT.startswith(TEXT)", "(loop is defined and loop.last)"),
    ),
    "TEXTS": (
        *(
            "['a', 'user']",
            "m.content.split()",
            "(m.keys() | list)",
            "[TEXT, TEXT]",
            "(TEXT, TEXT)",
            "TEXT.splitlines()",
        ),
        *("(TEXTS | sort)", "(TEXTS | reverse | list)", "(TEXTS | map('trim') | list)", "(TEXTS | select | list)"),
        *("(TEXTS | reject('eq', TEXT) | list)", "TEXT.partition(' ')", "TEXTS[1:]"),
    ),
    "MESSAGE": ("m", "messages[0]", "messages[-1]", "{'role': TEXT, 'content': TEXT}", "dict(MESSAGE, name=TEXT)"),
    "MESSAGES": (
        *("messages", "messages[1:]", "messages[::-1]", "(MESSAGES + [MESSAGE])"),
        *("(MESSAGES | selectattr('role', 'equalto', 'user') | list)", "(MESSAGES | sort(attribute='role'))"),
    ),
    "ANY": ("tools", "none", "1.5", "TEXT", "TEXT", "NUMBER", "TEST", "TEXTS", "MESSAGE", "MESSAGES"),
    "BODY": (
        *("{{ TEXT }}", "\n  <|end|>\n", "{{- ANY -}} ", "BODY BODY", "BODY\nBODY BODY", "{# a note #}\nBODY"),
        *("{% if TEST %}\nBODY{% endif %}", "  {%- if TEST -%} BODY{% elif TEST %}BODY{% else %}BODY{% endif +%}\n"),
        "{% for m in MESSAGES %}{{ loop.index0 }}BODY{% endfor %}",
        "{% for m in MESSAGES if TEST %}BODY{{ loop.revindex }}{% else %}BODY{% endfor %}",
        "{% for m in MESSAGES %}BODY{% if TEST %}{% break %}{% elif TEST %}{% continue %}{% endif %}BODY{% endfor %}",
        "{% for key, value in MESSAGE.items() %}{{ key }}={{ value }}{{ loop.cycle('a', 'b') }}{% endfor %}",
        "{% for key, value in MESSAGE | dictsort %}{{ key, value }}{{ loop.previtem }}{% endfor %}",
        "{% for place in range(NUMBER % 4) %}{{ messages[place] }}BODY{% endfor %}",
        "{% for part in [TEXTS] recursive %}{{ part if part is string else loop(part) }}{% endfor %}",
        *("{% set ns.text = TEXT %}BODY", "{% set ns.count = NUMBER % 5 %}BODY", "{% set m = MESSAGE %}BODY"),
        *("{% set kept %}BODY{% endset %}{{ kept }}", "{% set kept | trim %}BODY{% endset %}{{ kept }}"),
        *("{% filter upper %}BODY{% endfilter %}", "{% filter trim | replace(TEXT, 'b') %}BODY{% endfilter %}"),
        *("{% generation %}BODY{% endgeneration %}", "{% with m = MESSAGE %}BODY{% endwith %}"),
        *("{% call show(ANY) %}BODY{% endcall %}", "{% raw %}{{ m }}{% endraw %}", "{% set a, b = TEXT, ANY %}{{ b }}"),
        "{% if TEST and TEST %}{{ raise_exception(TEXT) }}{% endif %}",
    ),
}
PARTS = re.compile(rf"\b({'|'.join(GRAMMAR)})\b")
START = (
    "{% set ns = namespace(text='', count=1) %}{% set m = messages[0] %}{% set comma = joiner() %}"
    "{% macro show(value) %}({{ value }}{{ caller() if caller }}){% endmacro %}"
)
SYNTAX = (
    *("{{", "}}", "{%", "%}", "-", "(", ")", "'", "|", ".", "", " not ", " * 99999", " ** 9", " % ", "[0]", ".pop()"),
    *(" | list", " | first", " | center(9)", ".__class__", ".items()", "{% break %}", "{% endfor %}", "\ud800", "\0"),
)
CONTENTS = ("", "Hé", " a cat and a dög \n", "<b>é 世界</b>\n\n'x' \"y\"", "{{ 7 * 7 }} {0}", "12")
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Lyon", "days": 2}}}
# Python's names for objects, which no template means to print, and which differ between any two renderings.
ACCIDENTS = ("at 0x", "<namespace", "dict_items", "dict_keys", "dict_values", "<class", "<function")


def written(chance, kind, depth):
    spelling = chance.choice(GRAMMAR[kind] if depth else GRAMMAR[kind][:3])
    return PARTS.sub(lambda part: written(chance, part[0], max(depth - 1, 0)), spelling)


def any_variables(chance):
    messages = [
        {"role": chance.choice(("system", "user", "user", "assistant", "tool")), "content": chance.choice(CONTENTS)}
        | ({"tool_calls": [CALL]} if chance.random() < 0.2 else {})
        for _ in range(chance.randint(1, 4))
    ]
    others = {"tools": chance.choice((None, [CALL])), "add_generation_prompt": chance.random() < 0.5}
    return messages, {**others, "bos_token": "<s>"}


def their_rendering(source, messages, variables):
    """None if it fails."""
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        return render_jinja_template([messages], chat_template=source, **variables)[0][0]
    except Exception:
        return None


def chat_templates(chance, _folder):
    """Whatever renders has transformers' text. A template that is not damaged fails only where it fails there."""
    source, is_damaged = "".join(written(chance, "BODY", 4) for _ in range(3)), chance.random() < 0.4
    for _ in range(is_damaged * chance.randint(1, 2)):
        source = damage.damaged_text(chance, source, SYNTAX)
    source, (messages, variables) = START + source, any_variables(chance)
    given = repr((messages, variables))
    try:
        ours = ChatTemplate(source, {}).render(messages, **variables)
    except octavo.OctavoError as error:
        # transformers has no limits, so it is not given what was refused for its size.
        assert is_damaged or "too much" in str(error) or their_rendering(source, messages, variables) is None, source
        raise
    assert repr((messages, variables)) == given, f"it changed its input: {source!r}"
    theirs = their_rendering(source, messages, variables)
    assert ours == theirs or any(name in str(theirs).lower() for name in ACCIDENTS), (source, ours, theirs)

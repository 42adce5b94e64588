"""Chat templates render as in transformers, and one that would not end, or would fill memory, is an error."""

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo.support import limits
from octavo.tasks.chat_template import ChatTemplate

TEMPLATES = [
    "{% for m in messages %}\n  <{{ m['role'] }}>{{ m.content.strip() }}{{ eos_token }}\n  {% endfor %}",
    """{%- set ns = namespace(last=messages|length - 1, text='') %}
    {%- for m in messages[::-1] if m.role != 'system' %}{% set ns.text = ns.text ~ m.content.split('a')[-1] %}
    {%- if loop.index0 % 2 == 1 %}{% break %}{% endif %}{% endfor %}{{ ns.text | replace('b', 'cc') }} {{ ns.last }}""",
    """{% macro show(m) %}{% for key, value in m.items() %}{{ key|upper }}={{ value|tojson }};{% endfor %}{% endmacro %}
    {{ show(messages[0]) }}{{ messages | selectattr('role', 'eq', 'user') | map(attribute='content') | join(', ') }}
    {% generation %}{{ '{}: {}'.format(1, '-'.join(['x', 'y'])) + '=' * 3 }}{% endgeneration %}{{ tools is none }}
    {% set block %}{{ messages|tojson(indent=2) }}{% endset %}{{ block }}{% filter trim %} a {% endfilter %}""",
    # As Qwen3 finds the last query and splits off reasoning, with a filter that Octavo lacks in a branch not taken.
    """{%- if tools %}{% for tool in tools %}{{ tool | pprint }}{% endfor %}{% endif %}
    {%- set ns = namespace(seeking=true, query=-1) %}{%- for m in messages[::-1] %}
    {%- if ns.seeking and m.role == "user" and m.content is string and not(m.content.startswith('<')) %}
    {%- set ns.seeking = false %}{%- set ns.query = (messages|length - 1) - loop.index0 %}{% endif %}{% endfor %}
    {%- for m in messages %}{% if loop.index0 > ns.query or m.reasoning is defined %}
    {{- m.content.split('<')[0].rstrip('\\n').split('{')[-1].lstrip('\\n') }}{% endif %}
    {%- if loop.last or (messages[loop.index0 + 1].role != "tool") %}{{ '|' }}{% endif %}{% endfor %}
    {%- if enable_thinking is defined and enable_thinking is false %}no{% endif %}""",
    # As Llama 3, Gemma and Mistral take a system turn off the front, and look at each other turn's kind.
    """{{- bos_token }}{% if strftime_now is defined %}{{ strftime_now("%Y") | length }}{% endif %}
    {%- if messages[0]['role'] == 'system' %}{% set head = messages[0]['content']|trim %}
    {%- set messages = messages[1:] %}{% else %}{% set head = '' %}{% endif %}
    {%- set users = messages | selectattr("role", "equalto", "user") | list %}
    {%- for m in messages if not (m.role == 'ipython' or 'tool_calls' in m) %}{{ head if loop.first else "" }}
    {%- if (m['role'] == 'user') != (loop.index0 % 2 == 0) or m == users[-1] %}!{% endif %}
    {%- if m.content is mapping or m.content is iterable %}{{ (m|tojson(false, 4))[:-1] }}{% endif %}{% endfor %}""",
    # A test or a filter must not use up a loop or a lazy sequence, and a generation block has a scope of its own.
    """{% set roles = messages | map(attribute='role') %}{% set comma = joiner() %}{% set seen = 0 %}
    {% if roles is defined %}{{ roles | first }}{{ roles | list }}{% endif %}
    {% for m in messages %}{{ comma() }}{{ loop is defined }}{{ m.content | e }}{% endfor %}
    {% generation %}{% set seen = 1 %}{% endgeneration %}{{ seen }}""",
    "{{ ('<br>' | safe).join(messages | map(attribute='content')) + '<' }}",
]
MESSAGES = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["system", "user"]), "content": st.text("ab é\n{}<'\"")}), min_size=1
)
TOKENIZER = tiny.tokenizer(eos_token="[SEP]")


@pytest.mark.parametrize("source", TEMPLATES, ids=range(len(TEMPLATES)))
def test_it_renders_as_transformers_does(source):
    template = ChatTemplate(source, TOKENIZER.special_tokens_map)

    @given(MESSAGES)
    def agrees(messages):
        assert template.render(messages) == TOKENIZER.apply_chat_template(
            messages, chat_template=source, tokenize=False
        )

    agrees()


def test_the_limits_grow_with_the_text():
    text = "word " * 2_000_000
    assert len(ChatTemplate(TEMPLATES[0], {}).render([{"role": "user", "content": text}])) > len(text)


DOUBLING = "{%% set ns = namespace(x=%s) %%}{%% for _ in range(99) %%}{%% set ns.x = %s %%}{%% endfor %%}{{ ns.x }}"


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if b < 0 %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set _ = f(n - 1) ~ f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% set s = 'a' * 999999 %}{% for _ in range(99999) %}{{ s }}{% endfor %}",
        DOUBLING % ("'a'", "ns.x + ns.x"),
        DOUBLING % ("'a'", "ns.x ~ ns.x"),
        DOUBLING % ("1", "[ns.x, ns.x]"),
        DOUBLING % ("3", "ns.x * ns.x"),
        "{{ 'a' * 10000000000000 }}",
        "{{ 9 ** 9999999999 }}",
        "{{ '%9999999999999d' % 1 }}",
        "{{ '{:9999999999999}'.format(1) }}",
        "{{ 'a'.center(9999999999999) }}",
        "{{ 'a' | indent(9999999999999, true) }}",
        "{{ [[1]] | tojson(indent=9999999999999) }}",
        "{% set s = 'a' * 999999 %}{{ s.replace('a', s) }}",
        "{% set s = 'a' * 999999 %}{{ s | replace(new=s, old='a') }}",
        "{% set s = 'a' * 999999 %}{{ s.join(s) }}",
        "{% set s = 'a' * 999999 %}{{ [s] | map('replace', '', s) | list }}",
        "{% set s = 'a' * 250000 %}{{ (s * 4).rfind(s + 'b' + s) }}",
        DOUBLING.replace("(99)", "(900)") % ("range(1, 99999)", "ns.x | select"),
        "{{ [1] | batch(9999999999999, 0) | list }}",
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{% include 'other' %}",
        "{{ raise_exception('roles must alternate') }}",
        "{% for %}",
    ],
)
def test_a_bad_template_is_an_error(source, monkeypatch):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.1)
    with pytest.raises(octavo.OctavoError, match="chat template") as raised:
        ChatTemplate(source, {}).render([{"role": "user", "content": "hello"}])
    assert not isinstance(raised.value.__cause__, MemoryError)

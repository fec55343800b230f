from importlib.resources import files

import pytest

from hostprep.errors import RefusalError
from hostprep.runtime.recipe.cells import BadRowError
from tests.models.toys import toy_tokenizer

pytestmark = pytest.mark.training

REASONED = [
    {"role": "user", "content": "Add 1 and 2."},
    {"role": "assistant", "content": "<think>\nOne more than 2.\n</think>\n\nThat is 3."},
]


def chat_of(template, named=None, assistant_only_loss=False):
    from hostprep.runtime.recipe.chat import Chat

    return Chat.of(toy_tokenizer(template), named, assistant_only_loss)


def test_r1s_reasoning_is_trained_on_though_its_own_template_drops_it():
    own = (files("trl") / "chat_templates/deepseek_r1_distill.jinja").read_text()
    chat = chat_of(own)
    chat.check({"messages": REASONED})
    rendered = [
        chat.tokenizer.apply_chat_template(REASONED, chat_template=template, tokenize=False)
        for template in (own, chat.template)
    ]
    assert ["One more than 2." in text for text in rendered] == [False, True]


def test_a_row_whose_answer_the_template_drops_is_bad():
    chat = chat_of("{% for message in messages %}{{ message.content.split('</think>')[-1] }}{% endfor %}")
    with pytest.raises(BadRowError, match="the chat template drops 'One more than 2"):
        chat.check({"messages": REASONED})


def test_a_loss_on_the_assistants_turns_needs_turns_and_a_template_that_marks_them():
    with pytest.raises(RefusalError, match="marks the assistant's turns"):
        chat_of("{{ messages }}", assistant_only_loss=True)
    chat = chat_of((files("trl") / "chat_templates/qwen3.jinja").read_text(), assistant_only_loss=True)
    assert "generation" in chat.template.replace("add_generation_prompt", "")
    with pytest.raises(RefusalError, match="needs data with chat messages"):
        chat.check({"text": "Hi"})

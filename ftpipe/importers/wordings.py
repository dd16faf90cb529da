"""The chat formats that other trainers have built in, written as Jinja templates for model.chat_template."""

import re
from dataclasses import dataclass

_EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
_FIELD = re.compile(r"\{(text|bos_token)\}")


@dataclass(frozen=True)
class Wording:
    """What stands around each message. `{text}` is the message, and `{bos_token}` the tokenizer's first token."""

    system: str
    user: str
    # What follows a question, and so is the generation prompt.
    header: str
    answer: str
    # The token that ends an answer, and any other that the trainer adds to a tokenizer that lacks it.
    tokens: tuple[str, ...]
    opening: str = ""
    default_system: str = ""
    # The system prompt opens the first question, and has no turn of its own.
    joins_system: bool = False
    trims: bool = False
    # An answer without a thought gets an empty one.
    thinks: bool = False
    # What stands for an image, in a format that takes any.
    image: str = ""

    def jinja(self, *, is_thinking: bool = True, has_images: bool = False) -> str:
        """Return the template. Unless `is_thinking`, the empty thought belongs to the prompt."""
        header, answer = self.header, _printed(self.answer)
        if self.thinks and is_thinking:
            answer = f"{{% if 'think>' not in text %}}{_printed(_EMPTY_THOUGHT)}{{% endif %}}{answer}"
        elif self.thinks:
            header += _EMPTY_THOUGHT
        text = "{% set text = message.content %}"
        if has_images:
            text = (
                "{% set text %}{% if message.content is string %}{{ message.content }}{% else %}"
                f"{{% for part in message.content %}}{{{{ part.text if 'text' in part else {self.image!r} }}}}"
                "{% endfor %}{% endif %}{% endset %}"
            )
        text += "{% set text = text | trim %}" if self.trims else ""
        system, user = _printed(self.system), _printed(self.user)
        if self.joins_system:
            before = _expression(self.system).replace("text", "messages[0].content")
            is_first = "loop.index == 2 and messages[0].role == 'system'"
            system, user = "", f"{{% set text = ({before} if {is_first} else '') + text %}}{user}"
        return (
            f"{_printed(self.opening)}{{% for message in messages %}}{text}"
            f"{{% if message.role == 'system' %}}{system}"
            f"{{% elif message.role == 'user' %}}{user}"
            f"{{% elif message.role == 'assistant' %}}{_printed(header)}{answer}"
            "{% else %}{{ raise_exception('This template has no role ' + message.role) }}{% endif %}"
            f"{{% endfor %}}{{% if add_generation_prompt %}}{_printed(header)}{{% endif %}}"
        )


CHATML = Wording(
    system="<|im_start|>system\n{text}<|im_end|>\n",
    user="<|im_start|>user\n{text}<|im_end|>\n",
    header="<|im_start|>assistant\n",
    answer="{text}<|im_end|>\n",
    tokens=("<|im_end|>",),
)
LLAMA_3 = Wording(
    opening="{bos_token}",
    system="<|start_header_id|>system<|end_header_id|>\n\n{text}<|eot_id|>",
    user="<|start_header_id|>user<|end_header_id|>\n\n{text}<|eot_id|>",
    header="<|start_header_id|>assistant<|end_header_id|>\n\n",
    answer="{text}<|eot_id|>",
    tokens=("<|eot_id|>",),
)
GEMMA = Wording(
    opening="{bos_token}",
    system="{text}\n\n",
    user="<start_of_turn>user\n{text}<end_of_turn>\n",
    header="<start_of_turn>model\n",
    answer="{text}<end_of_turn>\n",
    tokens=("<end_of_turn>",),
    joins_system=True,
)


def _expression(pattern: str) -> str:
    return " + ".join(each if at % 2 else repr(each) for at, each in enumerate(_FIELD.split(pattern)) if each)


def _printed(pattern: str) -> str:
    return f"{{{{ {_expression(pattern)} }}}}" if pattern else ""

"""The code in a model card that loads an export and gets an answer."""

_CHAT = """messages = [{"role": "user", "content": "Your prompt"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")"""
_TEXT = 'inputs = tokenizer("The start of a text", return_tensors="pt")'


def python_usage(library: str, loader: str, *, is_chat: bool) -> str:
    """The stop tokens are passed, since peft does not read an adapter's generation config."""
    names = {"transformers": ["AutoTokenizer", "GenerationConfig"]}
    names[library] = [loader, *names.get(library, [])]
    imports = "\n".join(f"from {each} import {', '.join(names[each])}" for each in sorted(names))
    return f"""```python
{imports}

place = "."  # This folder, or its id on the Hub.
model = {loader}.from_pretrained(place, device_map="auto")
tokenizer = AutoTokenizer.from_pretrained(place)
stops = GenerationConfig.from_pretrained(place).eos_token_id

{_CHAT if is_chat else _TEXT}
outputs = model.generate(**inputs.to(model.device), max_new_tokens=256, do_sample=False, eos_token_id=stops)
print(tokenizer.decode(outputs[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```
"""


def image_usage(*, is_adapter: bool) -> str:
    loading = 'model = AutoModelForImageTextToText.from_pretrained(place, device_map="auto")'
    if is_adapter:
        loading = """config = PeftConfig.from_pretrained(place)
base, revision = config.base_model_name_or_path, config.revision
model = AutoModelForImageTextToText.from_pretrained(base, revision=revision, device_map="auto")
model = PeftModel.from_pretrained(model, place)"""
    peft = "from peft import PeftConfig, PeftModel\n" * is_adapter
    return f"""```python
{peft}from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig

place = "."  # This folder, or its id on the Hub.
{loading}
processor = AutoProcessor.from_pretrained(place)
stops = GenerationConfig.from_pretrained(place).eos_token_id

content = [{{"type": "image", "path": "picture.png"}}, {{"type": "text", "text": "Your prompt"}}]
messages = [{{"role": "user", "content": content}}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
outputs = model.generate(**inputs.to(model.device), max_new_tokens=256, do_sample=False, eos_token_id=stops)
print(processor.decode(outputs[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```
"""

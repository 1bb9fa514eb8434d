import pytest
import torch

from attnbench_suites._decoder.engine import Engine, Settings


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def generated():
    """Runs an engine of these settings; gives its rounds and the engine."""

    def run(prompt, count, model="smollm2-135m", device="cpu", stop=(), **settings):
        settings.setdefault("dtype", "f32")
        engine = Engine(Settings(str(model), device=device, **settings))
        prompt = engine.text.filler(prompt) if isinstance(prompt, int) else prompt
        engine.load(engine.blocks_for(len(prompt), count))
        return [step for step in engine.generate(prompt, count, stop) if step], engine

    return run


@pytest.fixture(scope="session")
def generated_ids(generated):
    return lambda *args, **settings: [
        i for step in generated(*args, **settings)[0] for i in step.ids
    ]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Saves a tiny random model of a transformers family; gives its folder and the model."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    def save(family="llama", shard="1GB", **options):
        sizes = {
            "hidden_size": 48,
            "intermediate_size": 80,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "vocab_size": 260,
        }
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **sizes | options)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        for parameter in model.parameters():  # norms start at 1 and biases at 0, which hides slips
            parameter.data += 0.2 * torch.randn_like(parameter)
        folder = tmp_path_factory.mktemp(family)
        model.save_pretrained(folder, max_shard_size=shard)
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
        return folder, model.eval()

    return save

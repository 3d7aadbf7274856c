import pytest

from tests.support.tiny_transformers import tiny_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A tiny model and the folder that it is saved in, made once."""
    made = {}

    def save(model_type, task, **overrides):
        key = model_type, task, str(overrides)
        if key not in made:
            model, folder = tiny_model(model_type, task, **overrides), tmp_path_factory.mktemp("hf")
            model.save_pretrained(folder)
            made[key] = model, folder
        return made[key]

    return save

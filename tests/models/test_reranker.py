import pytest

from corpuscle.models import hub
from corpuscle.models.encoders.reranker import Reranker
from corpuscle.schemas.settings import Settings


def test_scores_match_sentence_transformers_in_input_order():
    from sentence_transformers import CrossEncoder

    settings, query = Settings(), "who repairs the roof"
    texts = ["Rent.", "The Tenant shall repair the roof. " * 9, "Ships wait outside the harbour.", "The roof leaks."]
    model = CrossEncoder(str(hub.locate_model(settings.reranker)))
    expected = model.predict([(query, text) for text in texts], activation_fn=lambda logits: logits)
    assert Reranker(settings.reranker, settings.cache_directory).score_texts(query, texts) == pytest.approx(
        expected, abs=0.15
    )

import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from fastapi import FastAPI

from corpuscle import Corpus
from corpuscle.schemas.errors import BadRequestError
from tests.support.service import build_test_api, make_auth_headers, make_client, serve_on_loopback

KEY, OTHER_KEY = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))


@pytest.fixture(scope="module")
def issuer():
    provider = FastAPI()
    key = jwt.algorithms.ECAlgorithm.to_jwk(KEY.public_key(), as_dict=True)
    provider.get("/.well-known/openid-configuration")(lambda: {"jwks_uri": f"{url}/keys"})
    provider.get("/keys")(lambda: {"keys": [{**key, "kid": "one", "use": "sig"}]})
    with serve_on_loopback(provider) as url:
        yield url


@pytest.fixture
def authenticator_factory(corpus, issuer):
    corpus.add_user("dana", token=False)

    def make_authenticator(**settings):
        client = make_client(build_test_api(corpus, oidc_issuer=issuer, oidc_audience="corpuscle", **settings))

        def get_current_user(key=KEY, algorithm="ES256", **claims):
            default_claims = {
                "iss": issuer,
                "aud": "corpuscle",
                "sub": "dana",
                "iat": time.time(),
                "exp": time.time() + 60,
            }
            claims = {name: value for name, value in {**default_claims, **claims}.items() if value is not None}
            return client.post(
                "me",
                headers=make_auth_headers(
                    jwt.encode(claims, key and jwt.Key.load(key, algorithm), algorithm, {"kid": "one"})
                ),
            )

        return get_current_user

    return make_authenticator


def test_only_unexpired_token_with_expected_issuer_and_audience_is_accepted(authenticator_factory):
    get_current_user = authenticator_factory()
    assert get_current_user().json()["name"] == "dana"
    for overrides in [
        {"key": OTHER_KEY},
        {"key": None, "algorithm": "none"},
        {"key": "s" * 32, "algorithm": "HS256"},
        {"aud": "another"},
        {"iss": "another"},
        {"exp": time.time() - 600},
        {"exp": None},
        {"sub": None},
        {"sub": "stranger"},
    ]:
        assert get_current_user(**overrides).status_code == 401, overrides


def test_users_and_groups_are_provisioned_from_claims(corpus, authenticator_factory):
    corpus.add_to_group("legal", [])
    get_current_user = authenticator_factory(oidc_add_users=True, oidc_user_claim="email", oidc_groups_claim="groups")
    eli_claims = {"email": "eli@example.org", "email_verified": True}
    assert get_current_user(email="eli@example.org").status_code == 401
    assert get_current_user(**eli_claims, groups=["legal", "dana"]).json()["groups"] == ["legal"]
    assert get_current_user(**eli_claims).json()["groups"] == []
    assert get_current_user(**eli_claims, groups=["legal"], iat=time.time() - 30).json()["groups"] == []
    corpus.remove_user("eli@example.org")
    assert get_current_user(**eli_claims).status_code == 401


@pytest.mark.parametrize("settings", [{"oidc_issuer": "https://x"}, {"oidc_issuer": "http://x", "oidc_audience": "a"}])
def test_insecure_oidc_settings_are_rejected(tmp_path, settings):
    with pytest.raises(BadRequestError, match="oidc_issuer"):
        Corpus(tmp_path, **settings)

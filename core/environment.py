"""Settings read from environment variables."""

from typing import Literal

from pydantic import Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from .errors import UsageError
from .settings import first_problem


class Environment(BaseSettings):
    model_config = SettingsConfigDict(env_ignore_empty=True)

    device: str | None = Field(default=None, alias="GPRO_DEVICE", pattern=r"^(cpu|cuda(:\d+)?)$")
    dtype: Literal["float32", "bfloat16"] | None = Field(default=None, alias="GPRO_DTYPE")
    bits: Literal["4", "16"] | None = Field(default=None, alias="GPRO_BITS")
    engine: Literal["auto", "builtin", "vllm"] | None = Field(default=None, alias="GPRO_ENGINE")
    workers: int | None = Field(default=None, alias="GPRO_WORKERS", gt=0)
    cuda_graphs: bool = Field(default=True, alias="GPRO_CUDA_GRAPHS")
    feature_cache_gb: float = Field(default=20, alias="GPRO_FEATURE_CACHE_GB", ge=0)
    # Set by torchrun, `accelerate launch` and `train` itself, for each process of a training run.
    rank: int = Field(default=0, alias="RANK", ge=0)
    world_size: int = Field(default=1, alias="WORLD_SIZE", gt=0)
    server_api_key: SecretStr | None = Field(default=None, alias="GPRO_SERVER_API_KEY")
    openai_api_key: SecretStr | None = Field(default=None, alias="OPENAI_API_KEY")
    openai_organization: str | None = Field(default=None, alias="OPENAI_ORG_ID")
    openai_project: str | None = Field(default=None, alias="OPENAI_PROJECT_ID")
    openai_base_url: str = Field(default="https://api.openai.com/v1", alias="OPENAI_BASE_URL")


def read_environment() -> Environment:
    try:
        return Environment()
    except ValidationError as error:
        raise UsageError(f"Fix the environment variable {first_problem(error)}.") from error

"""A Django project in one file: stock dj-stripe, and a handler that records a welcome email.

pip install dj-stripe 'psycopg[binary]'
export DATABASE_URL=postgres://localhost/test CUSTOMER_DIRECTORY=$(mktemp -d)
hookproof drill drill.toml
"""

import os
from urllib.parse import urlsplit

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.http import Http404, HttpRequest, JsonResponse
from django.urls import include, path
from stripe_api import start_mock_api

ENDPOINT_UUID = "00000000-0000-4000-8000-000000000000"

database = urlsplit(os.environ["DATABASE_URL"])
settings.configure(
    ALLOWED_HOSTS=["127.0.0.1"],
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": database.path[1:],
            "USER": database.username,
            "PASSWORD": database.password,
            "HOST": database.hostname,
            "PORT": database.port,
        }
    },
    DJSTRIPE_FOREIGN_KEY_TO_FIELD="id",
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "djstripe"],
    # Creates the tables from the models, which is many times faster than replaying the migrations.
    MIGRATION_MODULES={"auth": None, "contenttypes": None, "djstripe": None},
    ROOT_URLCONF=__name__,
    SECRET_KEY="example",
    STRIPE_API_HOST=start_mock_api(),
    STRIPE_TEST_SECRET_KEY="sk_test_" + "0" * 24,
)
django.setup()

# Models can be imported only after django.setup().
from djstripe.event_handlers import djstripe_receiver  # noqa: E402
from djstripe.models import Customer, Event, WebhookEndpoint  # noqa: E402


@djstripe_receiver("customer.created")
def record_welcome_email(event: Event, **_: object) -> None:
    """dj-stripe calls this in the transaction that stores the event."""
    with connection.cursor() as sql:
        sql.execute("INSERT INTO emails VALUES (%s)", [event.data["object"]["id"]])


def get_customer_state(_: HttpRequest, customer_id: str) -> JsonResponse:
    """The drill's probe. Serve it in tests only."""
    if not (customer := Customer.objects.filter(id=customer_id).first()):
        raise Http404
    with connection.cursor() as sql:
        sql.execute("SELECT count(*) FROM emails WHERE customer_id = %s", [customer_id])
        return JsonResponse({"email": customer.email, "emails": sql.fetchone()[0]})


urlpatterns = [
    path("stripe/", include("djstripe.urls", namespace="djstripe")),
    path("state/<customer_id>", get_customer_state),
]

if __name__ == "__main__":
    if "emails" not in connection.introspection.table_names():
        call_command("migrate", run_syncdb=True, skip_checks=True)
        with connection.cursor() as sql:
            sql.execute("CREATE TABLE emails (customer_id text)")
    endpoint = {"secret": os.environ["STRIPE_WEBHOOK_SECRET"], "enabled_events": ["*"]}
    WebhookEndpoint.objects.update_or_create(
        id="we_example", djstripe_uuid=ENDPOINT_UUID, livemode=False, defaults=endpoint
    )
    call_command("runserver", os.environ["PORT"], use_reloader=False, skip_checks=True)

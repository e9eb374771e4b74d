"""A Stripe receiver on Django's ORM, in one file. libpq's variables locate the database."""

import json
import os

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection, models, transaction
from django.http import HttpRequest, HttpResponse
from django.urls import path
from stripe import SignatureVerificationError, WebhookSignature

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["127.0.0.1"],
    DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
    DATABASES={
        "default": {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
    },
)
django.setup()


class Record(models.Model):  # type: ignore[misc]
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        abstract = True
        app_label = "shop"


class StripeEvent(Record):
    stripe_id = models.TextField(unique=True)


class Invoice(Record):
    stripe_id = models.TextField(unique=True)
    status = models.TextField(default="open")


class Credit(Record):
    invoice = models.ForeignKey(Invoice, models.CASCADE)
    amount = models.IntegerField()


def receive_webhook(request: HttpRequest) -> HttpResponse:
    try:
        signature, secret = request.headers["stripe-signature"], os.environ["STRIPE_WEBHOOK_SECRET"]
        WebhookSignature.verify_header(request.body.decode(), signature, secret, 300)
        event = json.loads(request.body)
        data = event["data"]["object"]
    except (KeyError, TypeError, ValueError, SignatureVerificationError):
        return HttpResponse(status=400)
    with transaction.atomic():
        if StripeEvent.objects.get_or_create(stripe_id=event["id"])[1]:
            invoice, _ = Invoice.objects.get_or_create(stripe_id=data["id"])
            if event["type"] == "invoice.paid":
                invoice.status = "paid"
                invoice.save()
                Credit.objects.create(invoice=invoice, amount=data["amount_paid"])
    return HttpResponse()


urlpatterns = [path("webhooks", receive_webhook)]

if __name__ == "__main__":
    with connection.schema_editor() as editor:
        for model in [StripeEvent, Invoice, Credit]:
            if model._meta.db_table not in connection.introspection.table_names():
                editor.create_model(model)
    call_command("runserver", os.environ["PORT"], use_reloader=False, skip_checks=True)

import factory
from django.contrib.auth.models import Permission, User
from factory.django import DjangoModelFactory

from tests.shop.models import Customer, Order


class CustomerFactory(DjangoModelFactory):
    class Meta:
        model = Customer

    name = factory.Sequence("customer-{}".format)


class OrderFactory(DjangoModelFactory):
    class Meta:
        model = Order

    customer = factory.SubFactory(CustomerFactory)


class StaffFactory(DjangoModelFactory):
    class Meta:
        model = User
        skip_postgeneration_save = True

    username = factory.Sequence("staff-{}".format)
    is_staff = True

    @factory.post_generation
    def permissions(self, create, codenames):
        self.user_permissions.set(Permission.objects.filter(codename__in=codenames or ()))

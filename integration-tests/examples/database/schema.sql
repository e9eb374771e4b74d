-- The tables of the two Node examples.
CREATE TABLE IF NOT EXISTS stripe_events (id text PRIMARY KEY, received_at timestamptz DEFAULT now());
CREATE TABLE IF NOT EXISTS invoices (id text PRIMARY KEY, status text NOT NULL);
CREATE TABLE IF NOT EXISTS credits (
    id serial PRIMARY KEY,
    invoice_id text NOT NULL REFERENCES invoices,
    amount integer NOT NULL
);

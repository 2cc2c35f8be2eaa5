-- Campaigns record the arguments of their first `campaign send`. Those of format 1 have none.
ALTER TABLE _hiersql.campaigns ADD COLUMN send_arguments JSON;

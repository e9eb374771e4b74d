# frozen_string_literal: true

require 'net/http'
require 'sidekiq'

Sidekiq.configure_server { |config| config.redis = { path: 'redis.sock' } }

# Sends one webhook. Sidekiq retries a job that raises.
class WebhookJob
  include Sidekiq::Worker

  def perform(url, event_id, payload)
    response = Net::HTTP.post(URI(url), payload, 'x-event-id' => event_id, 'content-type' => 'application/json')
    raise "response status #{response.code}" unless response.is_a?(Net::HTTPSuccess)
  end
end

// Runs a tool loop of Vercel's AI SDK against a server, with each provider's default settings.
// `node ai_sdk.mjs URL MODEL` prints a line of JSON for each way that it was run.

import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, name] = process.argv.slice(2);
const settings = { baseURL, apiKey: "none", name: "kvgrove" };
const models = {
  responses: createOpenAI({ baseURL, apiKey: "none" })(name),
  chat: createOpenAICompatible(settings)(name),
  messages: createAnthropic({ baseURL, apiKey: "none" })(name),
};

for (const [route, model] of Object.entries(models)) {
  for (const run of [generateText, streamText]) {
    const asked = [];
    const get_weather = tool({
      description: "Get the current weather in a city.",
      inputSchema: z.object({ city: z.string() }),
      execute: async ({ city }) => (asked.push(city), "Snow, -7 degrees."),
    });
    const prompt = "What is the weather in Oslo?";
    const result = await run({ model, prompt, tools: { get_weather }, stopWhen: stepCountIs(3) });
    const answer = await result.text;
    console.log(JSON.stringify({ way: `${route} ${run.name}`, asked, answer }));
  }
}
